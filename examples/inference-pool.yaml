# For the Gateway API Inference Extension, whose endpoint picker chooses the replica. Deploy the picker as the Service
# smol-epp, and have it scrape port 8001 (`--model-server-metrics-port`), where the `vllm:` metrics are.
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smol
spec:
  source:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 3
  routing:
    forwarding: Disabled
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: smol
spec:
  selector:
    matchLabels:
      kvlodge.dev/model: smol
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: smol-epp
    port:
      number: 9002
