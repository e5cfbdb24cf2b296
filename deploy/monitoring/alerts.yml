# Prometheus's alert rules for llm-server. List this file under `rule_files`, and name the scrape job llm-server.
groups:
  - name: llm-server
    rules:
      - alert: LlmServerUnreachable
        expr: max(up{job="llm-server"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No front answers, or the queue's Redis is away.
      - alert: LlmServerHasNoDaemon
        expr: max(llm_server_processes{role="daemon"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No daemon is running, so no request can start.
      - alert: LlmServerRecordsDown
        expr: min(llm_server_records_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Keys and usage cannot be read or saved. `llm-server status` has the cause.
      - alert: LlmServerBackendDown
        expr: max by (backend) (llm_server_backend_up) == 0 unless max by (backend) (llm_server_backend_drained) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The backend {{ $labels.backend }} is down, and has not been drained.
      - alert: LlmServerConfigRefused
        expr: min(llm_server_config_in_force) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The saved config is not wholly in force. `llm-server status` has the cause.
      - alert: LlmServerRequestsFail
        expr: >-
          max by (model) (rate(llm_server_requests_total{outcome="error"}[10m]))
          / sum by (model) (max by (model, outcome) (rate(llm_server_requests_total[10m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
      - alert: LlmServerShortOfCapacity
        # Waits at people's own limits, and for a load, say nothing about capacity.
        expr: >-
          sum by (model) (max by (model, reason) (rate(llm_server_wait_seconds_total{reason=~"slot|cache|paused"}[15m])))
          / sum by (model) (max by (model, outcome) (rate(llm_server_requests_total[15m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} wait {{ $value | humanizeDuration }} for room. `llm-server plan` says what would help.
