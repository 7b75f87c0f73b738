# promtool test rules alerts.test.yml
rule_files:
  - alerts.yml
tests:
  # Lane 0 is sound. Lane 1 has lost its leader, lane 2 a copy, and lane 3 its disk.
  - interval: 1m
    input_series:
      - series: 'millrace_lane_replicas_wanted{job="millrace",instance="a"}'
        values: 3x20
      - series: 'millrace_lane_replicas_wanted{job="millrace",instance="b"}'
        values: 3x20
      - series: 'millrace_lane_leading{job="millrace",instance="a",lane="0"}'
        values: 1x20
      - series: 'millrace_lane_in_sync_replicas{job="millrace",instance="a",lane="0"}'
        values: 3x20
      - series: 'millrace_lane_writable{job="millrace",instance="a",lane="0"}'
        values: 1x20
      - series: 'millrace_lane_leading{job="millrace",instance="b",lane="0"}'
        values: 0x20
      - series: 'millrace_lane_in_sync_replicas{job="millrace",instance="b",lane="0"}'
        values: 0x20
      - series: 'millrace_lane_writable{job="millrace",instance="b",lane="0"}'
        values: 0x20
      - series: 'millrace_lane_leading{job="millrace",instance="a",lane="1"}'
        values: 0x20
      - series: 'millrace_lane_in_sync_replicas{job="millrace",instance="a",lane="1"}'
        values: 0x20
      - series: 'millrace_lane_writable{job="millrace",instance="a",lane="1"}'
        values: 0x20
      - series: 'millrace_lane_leading{job="millrace",instance="a",lane="2"}'
        values: 1x20
      - series: 'millrace_lane_in_sync_replicas{job="millrace",instance="a",lane="2"}'
        values: 2x20
      - series: 'millrace_lane_writable{job="millrace",instance="a",lane="2"}'
        values: 1x20
      - series: 'millrace_lane_leading{job="millrace",instance="a",lane="3"}'
        values: 1x20
      - series: 'millrace_lane_in_sync_replicas{job="millrace",instance="a",lane="3"}'
        values: 3x20
      - series: 'millrace_lane_writable{job="millrace",instance="a",lane="3"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 10m
        alertname: MillraceLaneHasNoLeader
        exp_alerts:
          - exp_labels: { job: millrace, lane: "1", severity: critical }
            exp_annotations:
              summary: Lane 1 has no leader. See millrace cluster status.
      - eval_time: 10m
        alertname: MillraceUnderReplicated
        exp_alerts:
          - exp_labels: { job: millrace, instance: a, lane: "2", severity: warning }
            exp_annotations:
              summary: Lane 2 has only 2 copies in sync.
      - eval_time: 10m
        alertname: MillraceLaneRefusesWrites
        exp_alerts:
          - exp_labels: { job: millrace, instance: a, lane: "3", severity: critical }
            exp_annotations:
              summary: Lane 3 has failed on a. See its log.
