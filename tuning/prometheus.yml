# One job named millrace for each cluster: the rules sum over a job's nodes.
# With users, a scrape from another host needs the basic_auth below. With observability.metrics_tls,
# any scrape needs the scheme and the tls_config.
global:
  scrape_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: millrace
    static_configs:
      - targets: ["127.0.0.1:9100"]
    # basic_auth: { username: prometheus, password_file: prometheus.token }
    # scheme: https
    # tls_config: { ca_file: ca.pem }
