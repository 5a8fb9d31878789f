# The real MCP servers that the recipes are tested against, and the conformance suite, which needs a recent Node.
servers="${SAGAFLOW_TEST_TOOLS:-$HOME/.cache/sagaflow-ci}/servers"
if [ "$(node -p 'parseInt(process.versions.node) >= 22' 2>/dev/null)" != true ]; then
  [ -x "$servers/node/bin/node" ] || micromamba create -y -q -p "$servers/node" -c conda-forge 'nodejs>=24'
fi
if [ ! -x "$servers/node_modules/.bin/conformance" ]; then
  mkdir -p "$servers"
  PATH="$servers/node/bin:$PATH" npm install --prefix "$servers" --no-audit --no-fund \
    @modelcontextprotocol/server-filesystem@2026.8.31 \
    @modelcontextprotocol/server-memory@2026.8.31 \
    @modelcontextprotocol/conformance@0.2.0-alpha.12
fi
if [ ! -x "$servers/git/bin/mcp-server-git" ]; then
  python3 -m venv "$servers/git"
  "$servers/git/bin/pip" install -q mcp-server-git==2026.10.19
fi
export SAGAFLOW_TEST_SERVERS="$servers"
