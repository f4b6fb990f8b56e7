# The least that serves a model: one replica, a 1Gi pool, one tenant and no key.
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smol
spec:
  source:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
