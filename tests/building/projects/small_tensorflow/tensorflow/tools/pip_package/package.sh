#!/bin/sh
set -e
here=tensorflow/tools/pip_package
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir "$stage/tensorflow"
cp "$here/setup.py" "$stage"
cp "$here/api.py" "$stage/tensorflow/__init__.py"
cp "bazel-bin/$here/core.so" "$stage/tensorflow"
cd "$stage"
"$PYTHON_BIN_PATH" setup.py bdist_wheel --dist-dir "$1"
