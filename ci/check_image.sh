#!/usr/bin/env bash
# Starts an image on the CPU, and checks that it answers only with the key that it made and stops cleanly.
#
#   ci/check_image.sh IMAGE [MODEL]
set -euo pipefail

image=${1:?usage: $0 IMAGE [MODEL]}
model=${2:-HuggingFaceTB/SmolLM2-135M-Instruct}

fail() {
  docker logs "$container" >&2
  echo "$image: $1" >&2
  exit 1
}

complete() {
  curl -s -o /dev/null -w '%{http_code}' --max-time 120 "$url/v1/completions" -d '{"prompt": "Hello", "max_tokens": 4}' "$@"
}

container=$(docker run --detach --publish 127.0.0.1::8000 "$image" "$model" --max-model-len 512)
trap 'docker rm --force "$container" > /dev/null' EXIT
url=http://$(docker port "$container" 8000) || fail "the server exited"

until curl -sf -o /dev/null --max-time 10 "$url/health"; do
  [[ $(docker inspect --format '{{.State.Running}}' "$container") == true ]] || fail "the server exited"
  ((SECONDS < 900)) || fail "the server was not ready in 15 minutes"
  sleep 1
done

[[ $(complete) == 401 ]] || fail "a request without the key was not refused"
key=$(docker exec "$container" cat /cache/api-key)
[[ $(complete -H "Authorization: Bearer $key") == 200 ]] || fail "a request with the key was not answered"
docker stop "$container" > /dev/null
[[ $(docker inspect --format '{{.State.ExitCode}}' "$container") == 0 ]] || fail "the server did not stop cleanly"
echo "$image serves."
