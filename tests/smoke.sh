#!/bin/sh
# Checks a running server with nothing but curl: tests/smoke.sh http://127.0.0.1:8000
# If the server has an admin key, give it in IPUSERVE_ADMIN_KEY.
set -eu

base=${1:?usage: smoke.sh BASE_URL}
base=${base%/}
model=$base/v2/models/smoke-$$

# An ONNX model: sum = Add(a, b), all float[2].
onnx() {
    printf '\010\010\072L\012\022\012\001a\012\001b\022\003sum\042\003Add\072\000'
    printf '\022\001gZ\017\012\001a\022\012\012\010\010\001\022\004\012\002\010\002Z\017\012\001'
    printf 'b\022\012\012\010\010\001\022\004\012\002\010\002b\021\012\003sum\022\012\012\010'
    printf '\010\001\022\004\012\002\010\002B\004\012\000\020\021'
}

# expect STEP STATUS TEXT CURL_ARGUMENTS...
expect() {
    step=$1 status=$2 text=$3
    shift 3
    reply=$(curl -sS --max-time 60 -w ' %{http_code}' \
        -H "Authorization: Bearer ${IPUSERVE_ADMIN_KEY:-none}" "$@")
    case $reply in
        *"$text"*" $status") echo "ok: $step" ;;
        *) echo "FAILED: $step: expected $status with $text, got: $reply" >&2; exit 1 ;;
    esac
}

a='{"name":"a","datatype":"FP32","shape":[2],"data":[1,3]}'
b='{"name":"b","datatype":"FP32","shape":[2],"data":[3,5]}'

expect health 200 '"ready":true' "$base/v2/health/ready"
onnx | expect upload 201 '"version":' -X PUT --data-binary @- "$model"
expect inference 200 '"data":[4.0,8.0]' -d "{\"inputs\":[$a,$b]}" "$model/infer"
expect error 400 "missing input 'b'" -d "{\"inputs\":[$a]}" "$model/infer"
expect delete 200 '"versions":' -X DELETE "$model"
expect gone 404 '"error":' "$model"
