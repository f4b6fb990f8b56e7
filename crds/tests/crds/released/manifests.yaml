# Sets every field that reaches the settings in the first release.
apiVersion: v1
kind: Secret
metadata: {name: keys}
stringData: {acme: "key-one\nkey-two", gateway: key-three, salt: pepper, hub: not-a-token}
---
apiVersion: v1
kind: Secret
metadata: {name: smol-root}
stringData: {secret: a root secret that only this test uses}
---
apiVersion: kvlodge.dev/v1alpha1
kind: CachePolicy
metadata: {name: teams}
spec:
  tenants:
    - name: acme
      apiKeySecretRef: {name: keys, key: acme}
      salt: {generation: 2, secretRef: {name: keys, key: salt}}
      memory: {guaranteed: 1Mi, limit: 50%}
      ttl: 10m
      adapters: [legal]
    - name: globex
  trustedHeader: {name: x-team, gatewayKeySecretRef: {name: keys, key: gateway}}
  unlistedTenants:
    memory: {limit: 10%}
    ttl: 1500ms
  sharedPrefixes:
    - {name: chat, messages: [{role: system, content: Be brief.}], tenants: [acme]}
    - {name: plain, text: Once upon a time}
---
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata: {name: smol}
spec:
  source:
    huggingFace:
      repo: example/smol
      revision: 0123456789abcdef0123456789abcdef01234567
      tokenSecretRef: {name: keys, key: hub}
  servedNames: [other]
  quantization: int8
  maxContext: 256
  kvCache:
    memory: 64Mi
    blockSize: 32
    spill: {path: /spill, size: 1Gi}
  adapters:
    - {name: legal, source: {path: /adapters/legal}, generation: 3}
  adapterMemory: 2Gi
  cachePolicyRef: {name: teams}
  pressureWindow: 90s
  routing: {forwarding: Disabled}
  replicas: 0
