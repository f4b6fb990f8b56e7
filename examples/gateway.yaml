# A gateway holds the only key, and names the tenant in a header. Replace the key: `openssl rand -hex 24`.
apiVersion: v1
kind: Secret
metadata:
  name: gateway
stringData:
  key: example-key-of-the-gateway
---
apiVersion: kvlodge.dev/v1alpha1
kind: CachePolicy
metadata:
  name: customers
spec:
  trustedHeader:
    name: x-tenant-id
    gatewayKeySecretRef: {name: gateway, key: key}
  tenants:
    - name: big-customer
      memory: {guaranteed: 40%}
  # Any other name gets a cache of its own, on these terms.
  unlistedTenants:
    memory: {limit: 10%}
    ttl: 5m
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
    name: customers
