# A tag such as v0.1.0 publishes the images and the chart under the repository's owner.
name: Release
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]
permissions:
  contents: read
  packages: write
jobs:
  check:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check the chart, and that the tag is the version
        id: names
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" Cargo.toml
          grep -Fx "version: $version" charts/kvlodge/Chart.yaml
          grep -Fx "appVersion: $version" charts/kvlodge/Chart.yaml
          helm lint --strict charts/kvlodge
          echo "version=$version" >> "$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_OUTPUT"

  # Each architecture is built on a machine of its own, and pushed under a tag of its own.
  build:
    needs: check
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04, image: kvlodge, folder: daemon}
          - {architecture: amd64, runner: ubuntu-24.04, image: kvlodge-cuda, folder: daemon/cuda}
          - {architecture: amd64, runner: ubuntu-24.04, image: kvlodge-operator, folder: operator}
          - {architecture: arm64, runner: ubuntu-24.04-arm, image: kvlodge, folder: daemon}
          - {architecture: arm64, runner: ubuntu-24.04-arm, image: kvlodge-operator, folder: operator}
    runs-on: ${{ matrix.runner }}
    env:
      IMAGE: ${{ needs.check.outputs.registry }}/${{ matrix.image }}
      TAG: ${{ needs.check.outputs.version }}-${{ matrix.architecture }}
      FOLDER: ${{ matrix.folder }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the image
        run: docker build -f "$FOLDER/Containerfile" -t "$IMAGE:$TAG" .
      - name: Push it
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$IMAGE:$TAG"

  publish:
    needs: [check, build]
    runs-on: ubuntu-24.04
    env:
      VERSION: ${{ needs.check.outputs.version }}
      REGISTRY: ${{ needs.check.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Package the chart
        run: |
          sed -i "s|repository: kvlodge|repository: $REGISTRY/kvlodge|" charts/kvlodge/values.yaml
          helm lint --strict charts/kvlodge
          helm package charts/kvlodge
      - name: Give the images the version's tag, and publish the chart
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          for image in "$REGISTRY"/{kvlodge,kvlodge-operator}:"$VERSION"; do
            docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          done
          docker buildx imagetools create --tag "$REGISTRY/kvlodge-cuda:$VERSION" "$REGISTRY/kvlodge-cuda:$VERSION-amd64"
          helm push "kvlodge-$VERSION.tgz" "oci://$REGISTRY/charts"
