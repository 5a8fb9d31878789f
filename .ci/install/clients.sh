# Clients that we did not write: the MCP Inspector and Claude Code. Sourced by .ci/run.
clients="${SAGAFLOW_TEST_TOOLS:-$HOME/.cache/sagaflow-ci}/clients"
if ! command -v npm >/dev/null; then
  [ -x "$clients/node/bin/npm" ] || micromamba create --yes --quiet --prefix "$clients/node" -c conda-forge 'nodejs>=26'
  export PATH="$clients/node/bin:$PATH"
fi
export SAGAFLOW_TEST_INSPECTOR="$clients/node_modules/.bin/mcp-inspector"
export SAGAFLOW_TEST_CLAUDE="$clients/node_modules/.bin/claude"
if [ ! -x "$SAGAFLOW_TEST_INSPECTOR" ] || [ ! -x "$SAGAFLOW_TEST_CLAUDE" ]; then
  mkdir -p "$clients"
  npm install --prefix "$clients" --no-audit --no-fund --no-package-lock --loglevel error \
    @modelcontextprotocol/inspector@2.19.0 @anthropic-ai/claude-code@2.1.361
fi
unset clients
