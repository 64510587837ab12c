# Scales one queue's workers from zero, by the metric of `lmworker metrics`.
# The exporter must run apart from the workers, with Prometheus scraping it.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat-1
spec:
  scaleTargetRef:
    name: lmworker-chat-1 # a Deployment of `lmworker worker --queue chat-1 --model-name chat`
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 300 # seconds with no work before the last worker goes
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        # Short jobs can come and go between two scrapes, so recent use also keeps one worker.
        query: >-
          max(lmworker:workers_needed{queue="chat-1"} > 0
          or lmworker:idle_seconds{queue="chat-1"} < bool 60)
        threshold: "1" # the metric is the number of replicas
        ignoreNullValues: "false" # or a lost exporter would look like no work
