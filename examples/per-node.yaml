# One replica on each node that has the label: `kubectl label node NAME example.com/inference=true`.
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smol
spec:
  source:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
  placement: PerNode
  pod:
    nodeSelector:
      example.com/inference: "true"
