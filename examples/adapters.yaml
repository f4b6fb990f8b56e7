# A LoRA adapter that one of two tenants may use. Bring your own PEFT files: in a cluster, in the folder `legal` of the
# claim `adapters`; for `kvlodge serve -f`, in /adapters/legal. Replace the keys: `openssl rand -hex 24`.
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
      adapters: [legal]
    - name: globex
      apiKeySecretRef: {name: keys, key: globex}
---
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smol
spec:
  source:
    huggingFace:
      repo: HuggingFaceTB/SmolLM2-135M-Instruct
  adapters:
    - name: legal
      source: {path: /adapters/legal}
      generation: 1 # raise it after you replace the files
  cachePolicyRef:
    name: teams
  pod:
    volumes:
      - name: adapters
        persistentVolumeClaim: {claimName: adapters, readOnly: true}
    volumeMounts:
      - {name: adapters, mountPath: /adapters, readOnly: true}
