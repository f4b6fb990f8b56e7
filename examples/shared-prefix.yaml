# Two tenants reuse one system prompt, and nothing that follows it. Replace the keys: `openssl rand -hex 24`.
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
  name: support
spec:
  tenants:
    - name: acme
      apiKeySecretRef: {name: keys, key: acme}
    - name: globex
      apiKeySecretRef: {name: keys, key: globex}
  sharedPrefixes:
    - name: support
      messages:
        - role: system
          # Clients must send exactly this text. `>-` and `|-` add no final newline; `>` and `|` do.
          content: >-
            You answer questions about our products. Be brief, and say so when you do not know.
---
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smol
spec:
  source:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
  cachePolicyRef:
    name: support
