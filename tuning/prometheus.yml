# One job named millrace for each cluster: the rules sum over a job's nodes.
global:
  scrape_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: millrace
    static_configs:
      - targets: ["127.0.0.1:9100"]
