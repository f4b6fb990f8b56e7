# A tag such as v0.1.0 publishes the images and the chart under the repository's owner.
name: Release
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]
permissions:
  contents: read
  packages: write
jobs:
  publish:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" Cargo.toml
          grep -Fx "version: $version" charts/kvlodge/Chart.yaml
          grep -Fx "appVersion: $version" charts/kvlodge/Chart.yaml
          echo "VERSION=$version" >> "$GITHUB_ENV"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_ENV"
      - name: Build the images and the chart
        run: |
          docker build -f daemon/Containerfile -t "$REGISTRY/kvlodge:$VERSION" .
          docker build -f daemon/cuda/Containerfile -t "$REGISTRY/kvlodge-cuda:$VERSION" .
          docker build -f operator/Containerfile -t "$REGISTRY/kvlodge-operator:$VERSION" .
          sed -i "s|repository: kvlodge|repository: $REGISTRY/kvlodge|" charts/kvlodge/values.yaml
          helm lint --strict charts/kvlodge
          helm package charts/kvlodge
      - name: Publish them
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$REGISTRY/kvlodge:$VERSION"
          docker push "$REGISTRY/kvlodge-cuda:$VERSION"
          docker push "$REGISTRY/kvlodge-operator:$VERSION"
          helm push "kvlodge-$VERSION.tgz" "oci://$REGISTRY/charts"
