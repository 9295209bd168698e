#!/bin/sh
# The build folder's kvx-eval, for ./dev run. The wheel has its own.
exec python -P -m kvx.eval "$@"
