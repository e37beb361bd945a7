#!/usr/bin/env bash
# Becomes Apache's name server or broker, on loopback, with all its files under FOLDER.
# Usage: rocketmq.sh namesrv FOLDER NAMESRV_PORT
#        rocketmq.sh broker FOLDER NAMESRV_PORT PORT [KEY=VALUE...]
# JAVA_FLAGS replaces the default JVM flags, which favour a quick start. ROCKETMQ_VERSION replaces 5.5.1.
set -euo pipefail

role=$1 folder=$2 namesrv_port=$3
classpath=$("$(dirname "$0")/classpath.sh" broker "${ROCKETMQ_VERSION:-5.5.1}")
mkdir -p "$folder"
settings=$folder/$role.conf
if [[ $role == namesrv ]]; then
  main=namesrv.NamesrvStartup
  printf '%s\n' bindAddress=127.0.0.1 "listenPort=$namesrv_port" >"$settings"
else
  main=broker.BrokerStartup
  # Without the longer wait in the send queue, a deep pipeline is refused as busy.
  printf '%s\n' brokerName=broker-a bindAddress=127.0.0.1 brokerIP1=127.0.0.1 brokerIP2=127.0.0.1 \
    "namesrvAddr=127.0.0.1:$namesrv_port" "listenPort=$4" haListenPort=0 "storePathRootDir=$folder/store" \
    flushDiskType=SYNC_FLUSH waitTimeMillsInSendQueue=3000 "${@:5}" >"$settings"
fi

# 4.9 does not start without these.
mkdir -p "$folder/conf"
echo '<configuration/>' >"$folder/conf/logback_$role.xml"

read -ra flags <<<"${JAVA_FLAGS:--Xmx1g -XX:+UseSerialGC -XX:TieredStopAtLevel=1}"
for package in java.lang java.nio jdk.internal.misc jdk.internal.ref sun.nio.ch; do
  flags+=(--add-opens "java.base/$package=ALL-UNNAMED")
done
export ROCKETMQ_HOME=$folder
exec java "${flags[@]}" "-Duser.home=$folder" -cp "$classpath" "org.apache.rocketmq.$main" -c "$settings"
