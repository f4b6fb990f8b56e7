# Two tenants, each with its own key, cache and budget. Replace the keys: `openssl rand -hex 24`.
apiVersion: v1
kind: Secret
metadata:
  name: keys
stringData:
  acme: example-key-of-acme
  globex: example-key-of-globex
---
apiVersion: kvlodge.dev/v1alpha1
kind: CachePolicy
metadata:
  name: teams
spec:
  tenants:
    - name: acme
      apiKeySecretRef: {name: keys, key: acme}
      memory:
        guaranteed: 25% # nothing that globex sends takes this from acme
    - name: globex
      apiKeySecretRef: {name: keys, key: globex}
      memory:
        limit: 90%
      ttl: 30m
---
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smol
spec:
  source:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
  kvCache:
    memory: 512Mi
  cachePolicyRef:
    name: teams
