# Temporal's development server, which the tests start on loopback. Sourced by .ci/run.
if [ -z "${SAGAFLOW_TEST_TEMPORAL:-}" ] && ! command -v temporal >/dev/null; then
  export SAGAFLOW_TEST_TEMPORAL="${SAGAFLOW_TEST_TOOLS:-$HOME/.cache/sagaflow-ci}/temporal/bin/temporal"
  [ -x "$SAGAFLOW_TEST_TEMPORAL" ] ||
    micromamba create --yes --quiet --prefix "${SAGAFLOW_TEST_TEMPORAL%/bin/*}" -c conda-forge temporalio-cli
fi
