# prometheus --config.file config/prometheus.yml
# One `lmworker metrics` serves the whole fleet. A second target would count everything twice.
global:
  scrape_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: lmworker
    static_configs:
      - targets: ["127.0.0.1:9465"]
