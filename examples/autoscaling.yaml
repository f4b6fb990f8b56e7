# The operator chooses the number of replicas from cache pressure and queues. Nothing else needs to be installed.
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smol
spec:
  source:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
  autoscaling:
    minReplicas: 1
    maxReplicas: 4
    targetPressure: 0.8
    scaleDownDelay: 10m
  pod:
    resources:
      requests: {cpu: 1}
