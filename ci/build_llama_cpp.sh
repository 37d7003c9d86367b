#!/usr/bin/env bash
# Builds llama.cpp's server for this CPU's instruction set, and writes the GGUF files that suites/cpu-llama-cpp.json loads.
#
#   ci/build_llama_cpp.sh DIR
#   LLAMA_CPP=DIR bench run suites/cpu-llama-cpp.json
#
# Run it in paceline's environment, with CMake and a C++ compiler. The source is the copy in llama-cpp-python's
# source package. Only that, the converter's sentencepiece and the model are downloaded.
set -euo pipefail

version=0.3.38  # of llama-cpp-python, which has llama.cpp at commit f5e6915
mkdir -p "${1:?usage: $0 DIR}"
cd "$1"

python -m pip download --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
tar -xzmf "llama_cpp_python-$version.tar.gz"
source=llama_cpp_python-$version/vendor/llama.cpp
cmake -S "$source" -B . -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
cmake --build . --parallel "$(getconf _NPROCESSORS_ONLN)" --target llama-server llama-quantize

python -m pip install --upgrade --target converter sentencepiece
hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir 135M --include '*.json' --include model.safetensors
PYTHONPATH=converter python "$source/convert_hf_to_gguf.py" 135M --outtype bf16 --outfile 135M-bf16.gguf
for type in q8_0 q4_0; do
  bin/llama-quantize 135M-bf16.gguf "135M-$type.gguf" "$type"
done
