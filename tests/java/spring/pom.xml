<?xml version="1.0" encoding="UTF-8"?>
<!-- Apache's Spring Boot starter, which the application beside this file runs on. The tests set its version. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>hypergol.tests</groupId>
  <artifactId>spring</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-spring-boot-starter</artifactId>
      <version>${rocketmq.version}</version>
    </dependency>
  </dependencies>
</project>
