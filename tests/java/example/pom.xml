<?xml version="1.0" encoding="UTF-8"?>
<!-- Apache's benchmark producer and consumer. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>hypergol.tests</groupId>
  <artifactId>example</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-example</artifactId>
      <version>${rocketmq.version}</version>
    </dependency>
  </dependencies>
</project>
