# A HorizontalPodAutoscaler drives the model through /scale. It needs an adapter, such as prometheus-adapter, that
# serves kvlodge_cache_pressure as a metric of pods. The model sets neither `autoscaling` nor `replicas`.
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smol
spec:
  source:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: smol
spec:
  scaleTargetRef: {apiVersion: kvlodge.dev/v1alpha1, kind: InferenceModel, name: smol}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: kvlodge_cache_pressure}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    # Pressure describes the last five minutes, so a new replica takes that long to show.
    scaleUp:
      policies: [{type: Percent, value: 100, periodSeconds: 300}]
    scaleDown:
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
