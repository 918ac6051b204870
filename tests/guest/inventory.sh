#!/bin/sh
# All that a job could leave behind, one thing a line.
ip -o link | awk '{print "link", $2}' | sed 's/@.*//'
ip route show table all | sed 's/^/route /; s/ linkdown//'
# Docker makes tables and chains when it first needs them, and keeps them empty. Of its tables only the rules count.
nft -s list ruleset 2>/dev/null | awk '
    $1 == "table" {table = $2 " " $3; part = ""}
    $1 ~ /^(chain|set|map)$/ && $NF == "{" {part = $2}
    {sub(/ *# count [0-9]+$/, "")}
    NF == 0 || $1 == "}" {next}
    table !~ /^ip6? (raw|nat|filter)$/ || $1 !~ /^(table|chain|type)$/ {$1 = $1; print "rule", table, part ":", $0}'
awk '$5 !~ "^/run/(user|credentials)" {print "mount", $5}' /proc/self/mountinfo
find /sys/fs/cgroup -type d \( -path '*/htcondor/*' -o -path '*/condor_docker_net/*' -o -name '*condor_docker_net-*' \) |
    sed 's/^/cgroup /'
find /run/condor_docker_net -mindepth 2 | sed 's/^/file /'
docker ps -aq | sed 's/^/container /'
