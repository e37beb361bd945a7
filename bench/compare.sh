#!/usr/bin/env bash
# Runs Java RocketMQ and hypergol in turn, on the same core and disk and with sync flush, and prints the
# ratios. It takes about twelve minutes, and needs Java 17, Maven, jq, 6 GB of memory and 40 GB of disk.
# Usage: bench/compare.sh [FOLDER]     FOLDER is on the disk to test; the default is target/
set -euo pipefail

root=$(dirname "$(realpath "$0")")/..
broker_core=${BROKER_CORE:-0} load_core=${LOAD_CORE:-1} namesrv_port=${NAMESRV_PORT:-19876} port=${PORT:-20911}
hypergol=$root/target/release/hypergol
cargo build --quiet --release --locked --manifest-path "$root/Cargo.toml"
"$root/tests/java/classpath.sh" broker 5.5.1 >/dev/null
scratch=$(mktemp -d "${1:-$root/target}/compare.XXXXXX")

stop_servers() {
  local pids
  mapfile -t pids < <(jobs -p)
  if ((${#pids[@]})); then kill "${pids[@]}"; fi
  wait
}
trap 'stop_servers; rm -rf "$scratch"' EXIT

# Waits until the last server started prints $2 to the file $1.
await() {
  until grep -qs "$2" "$1"; do
    kill -0 $! || { cat "$1" >&2; exit 1; }
    sleep 0.005
  done
}

# Runs the rest of the arguments as broker $1, which prints $2 when it is ready, and records its start.
start() {
  local began=$EPOCHREALTIME
  taskset -c "$broker_core" "${@:3}" >"$scratch/$1.log" 2>&1 &
  pid=$!
  await "$scratch/$1.log" "$2"
  jq -n "{start_ms: (($EPOCHREALTIME - $began) * 1000)}" >>"$scratch/$1.json"
  sleep 2
  jq -n "{idle_mb: ($(ps -o rss= "$pid") * 1024 / 1e6)}" >>"$scratch/$1.json"
}

load() {
  "$hypergol" bench --namesrv "127.0.0.1:$namesrv_port" --core "$load_core" --broker-pid "$pid" --format json "$@"
}

measure() {
  for run in 1 2 3; do
    echo "$1: run $run of 3" >&2
    load --size 128B | jq '{small_rate: .sent.per_second, small_cpu: .broker.cpu_us_per_message}'
    load --size 1KiB | jq '{large_rate: .sent.per_second, large_cpu: .broker.cpu_us_per_message}'
    load --size 1KiB --rate 10000 --consume live --warmup 5s --duration 15s |
      jq '.consumed.latency_us | {p50: .p50, p99: .p99}'
    load --topic deals --kind transactional | jq '{transaction_rate: .sent.per_second}'
    load --topic timers --kind delayed --rate 200 --consume live --warmup 2s |
      jq '{timer_p99: .consumed.latency_us.p99, early: (100 * .early / .verified)}'
    load --topic timers --kind delayed | jq '{delayed_rate: .sent.per_second}'
  done >>"$scratch/$1.json"
  stop_servers
  rm -rf "${scratch:?}/$1"
}

taskset -c "$load_core" "$root/tests/java/rocketmq.sh" namesrv "$scratch/java" "$namesrv_port" >"$scratch/namesrv.log" 2>&1 &
await "$scratch/namesrv.log" 'boot success'
# The heap and collector of Apache's own start script, at half its size.
JAVA_FLAGS='-Xms4g -Xmx4g -XX:+AlwaysPreTouch -XX:+UseG1GC -XX:G1HeapRegionSize=16m -XX:G1ReservePercent=25
  -XX:InitiatingHeapOccupancyPercent=30'
JAVA_FLAGS=${JAVA_FLAGS//$'\n'/} start java 'boot success' \
  "$root/tests/java/rocketmq.sh" broker "$scratch/java" "$namesrv_port" "$port" diskMaxUsedSpaceRatio=95
echo "java: warming up its compiler for three minutes" >&2
# A cold JVM may refuse or drop some of this load.
load --duration 90s --consume none >/dev/null || true
load --duration 20s --rate 10000 --consume live >/dev/null || true
load --duration 20s --topic deals --kind transactional >/dev/null || true
load --duration 10s --topic timers --kind delayed >/dev/null || true
measure java

start hypergol Ready "$hypergol" serve --data "$scratch/hypergol" --namesrv-port "$namesrv_port" --port "$port" --http-port 0
measure hypergol

jq -nr --slurpfile java "$scratch/java.json" --slurpfile ours "$scratch/hypergol.json" '
  def median($key): map(.[$key] // empty) | sort | .[length / 2 | floor];
  def show: if . >= 100 then round else . * 100 | round / 100 end;
  def row($name; $key; $more_is_better):
    ($java | median($key)) as $j | ($ours | median($key)) as $h
    | [$name, ($j | show), ($h | show), "\(if $more_is_better then $h / $j else $j / $h end | show)x"];
  def plain($name; $key): [$name, ($java, $ours | median($key) | show), "-"];
  ["median of three", "Java", "hypergol", "better by"],
  row("128 B pipelined, messages/s"; "small_rate"; true),
  row("128 B pipelined, CPU µs/message"; "small_cpu"; false),
  row("1 KiB pipelined, messages/s"; "large_rate"; true),
  row("1 KiB pipelined, CPU µs/message"; "large_cpu"; false),
  row("10,000/s end to end, p50 µs"; "p50"; false),
  row("10,000/s end to end, p99 µs"; "p99"; false),
  row("delayed 128 B, messages/s"; "delayed_rate"; true),
  row("transactional 128 B, commits/s"; "transaction_rate"; true),
  plain("timers at 200/s, p99 lateness µs"; "timer_p99"),
  plain("timers at 200/s, % delivered early"; "early"),
  plain("start, ms (one run; Java pre-touches its heap)"; "start_ms"),
  plain("idle memory, MB (the same)"; "idle_mb")
  | @tsv' | while IFS=$'\t' read -r name java ours ratio; do
  printf '%10s %10s %10s  %s\n' "$java" "$ours" "$ratio" "$name"
done
