# KEDA drives the model through /scale, from Prometheus. The model sets neither `autoscaling` nor `replicas`.
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smol
spec:
  source:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: smol
spec:
  scaleTargetRef: {apiVersion: kvlodge.dev/v1alpha1, kind: InferenceModel, name: smol}
  minReplicaCount: 1
  maxReplicaCount: 4
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # KEDA divides the sum by the threshold to get the number of replicas.
        query: sum(kvlodge_cache_pressure{namespace="default", model_name="smol"})
        threshold: "1"
