# For the Gateway API Inference Extension, whose endpoint picker chooses the replica. Deploy llm-d-router's picker as the
# Service smol-epp. The `vllm:` metrics are on port 8001, so its EndpointPickerConfig needs:
#
#   plugins:
#     - type: metrics-data-source
#       parameters: {port: 8001}
#     - type: core-metrics-extractor
#   dataLayer:
#     sources:
#       - pluginRef: metrics-data-source
#         extractors: [{pluginRef: core-metrics-extractor}]
#
# With the chart's NetworkPolicy, add the picker to `networkPolicy.adminFrom`.
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smol
spec:
  source:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 2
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
