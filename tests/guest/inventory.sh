#!/bin/sh
# All that a job could leave behind, one thing a line.
ip -o link | awk '{print "link", $2}' | sed 's/@.*//'
ip route show table all | sed 's/^/route /; s/ linkdown//'
nft -s list ruleset 2>/dev/null | sed 's/^/rule /'
awk '$5 !~ "^/run/(user|credentials)" {print "mount", $5}' /proc/self/mountinfo
find /sys/fs/cgroup -type d \( -path '*/htcondor/*' -o -path '*/condor_docker_net/*' -o -name '*condor_docker_net-*' \) |
    sed 's/^/cgroup /'
find /run/condor_docker_net -mindepth 2 | sed 's/^/file /'
docker ps -aq | sed 's/^/container /'
