# Alert rules for nodes scraped under the job name "perch". docs/monitoring.md says what to do about each.
groups:
  - name: perch
    rules:
      - alert: PerchDown
        expr: up{job="perch"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: PerchArchiveDown
        expr: perch_archive_up{link="read"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read from {{ $labels.archive }}."

      - alert: PerchFeedDown
        expr: perch_archive_up{link="feed"} == 0 and ignoring (link) perch_archive_up{link="read"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.archive }} gives {{ $labels.instance }} no feed, so queries go to the archive."

      - alert: PerchIncompleteAnswers
        expr: rate(perch_incomplete_answers_total[5m]) / sum without (cache) (rate(perch_queries_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the answers of {{ $labels.instance }} may lack events."

      - alert: PerchWrongAnswers
        expr: >-
          sum without (result) (increase(perch_audits_total{result="mismatch"}[1h]))
            / sum without (result) (increase(perch_audits_total[1h])) > 0.01
          and sum without (result) (increase(perch_audits_total{result="mismatch"}[1h])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the audited hits of {{ $labels.instance }} differed from the archives' answer."

      - alert: PerchSlowQueries
        expr: histogram_quantile(0.99, sum without (cache) (rate(perch_query_duration_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One query in a hundred takes over {{ $value | humanizeDuration }} on {{ $labels.instance }}."

      - alert: PerchCacheTooSmall
        expr: >-
          sum without (cache) (rate(perch_queries_total{cache="hit"}[30m]))
            / sum without (cache) (rate(perch_queries_total{cache=~"hit|miss"}[30m])) < 0.5
          and sum without (reason) (increase(perch_store_removed_events_total{reason="evicted"}[30m])) > perch_store_events
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} evicts its whole cache every half hour and hits {{ $value | humanizePercentage }} of queries."

      - alert: PerchOverloaded
        expr: >-
          increase(perch_refusals_total{reason=~"overload|max_connections|max_own_connections|no_room_for_message|no_memory"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps turning clients away: {{ $labels.reason }}."

      # A reason's series appears with its first refusal, which increase() alone would miss.
      - alert: PerchWritesFailing
        expr: >-
          increase(perch_refusals_total{reason=~"disk|full"}[10m]) > 0
          or (perch_refusals_total{reason=~"disk|full"} unless perch_refusals_total offset 10m)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot store events: {{ $labels.reason }}."

      - alert: PerchPeerDisconnected
        expr: perch_cluster_peer_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} shares nothing with its peer {{ $labels.peer }}."

      - alert: PerchPeerLagging
        expr: perch_cluster_peer_lag_entries > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.peer }} is {{ $value }} entries behind {{ $labels.instance }}."

      - alert: PerchAloneInCluster
        expr: perch_cluster_members == 1 and on (job) count by (job) (perch_cluster_members) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sees none of the other nodes."

      - alert: PerchOutOfFiles
        expr: process_open_fds{job="perch"} / process_max_fds > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its file descriptors in use."
