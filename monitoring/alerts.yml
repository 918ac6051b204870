# Prometheus alert rules for condor_docker_net. Name this file under `rule_files`.
groups:
  - name: condor_docker_net
    rules:
      - alert: DockerNetDaemonSilent
        # A stopped daemon leaves its last file behind, which may still say that it is healthy.
        expr: time() - condor_docker_net_last_update_time_seconds > 180 and condor_docker_net_enabled == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} has stopped writing its metrics."
          description: Run `condor_docker_net doctor` there.
      - alert: DockerNetUnhealthy
        expr: condor_docker_net_healthy == 0 and condor_docker_net_enabled == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot count jobs."
          description: Run `condor_docker_net doctor` there.
      - alert: DockerNetWarnings
        expr: condor_docker_net_warnings > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} has had warnings for half an hour."
          description: Run `condor_docker_net doctor` there.
      - alert: DockerNetStartsFail
        expr: sum without (outcome) (increase(condor_docker_net_refused_starts_total{outcome!="hold"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.instance }} go back to the queue, or run uncounted."
          description: The daemon's log has the reason for each.
      - alert: DockerNetTotalsMissAds
        expr: >
          increase(condor_docker_net_unreported_runs_total[1h]) > 4
          and increase(condor_docker_net_unreported_runs_total[1h]) > increase(condor_docker_net_ended_runs_total[1h]) / 2
        labels: {severity: warning}
        annotations:
          summary: "Most final totals on {{ $labels.instance }} reach only the ledger, and not the jobs' ads."
          description: Run `condor_docker_net doctor` there.
      - alert: DockerNetLedgerBehind
        expr: min_over_time(condor_docker_net_waiting_records[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Records on {{ $labels.instance }} are waiting for the ledger, and a reboot would lose them."
          description: See whether the disk of DOCKER_NET_LEDGER is full.
      - alert: DockerNetTaskFailures
        expr: increase(condor_docker_net_task_failures_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A task of the daemon on {{ $labels.instance }} has failed, and was restarted."
          description: The daemon's log has the traceback.
      - alert: DockerNetVersionsDiffer
        expr: count(count by (version) (condor_docker_net_build_info)) > 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: The nodes have run different versions for a day.
          description: Run `condor_docker_net doctor --pool` to list them.
