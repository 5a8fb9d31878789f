# The real MCP servers that the recipes are tested against, and the conformance suite.
servers="${SAGAFLOW_TEST_TOOLS:-$HOME/.cache/sagaflow-ci}/servers"
if [ "$(node -p 'parseInt(process.versions.node) >= 26' 2>/dev/null)" != true ]; then
  [ -x "$servers/node/bin/node" ] || micromamba create -y -q -p "$servers/node" -c conda-forge 'nodejs>=26'
fi
if [ ! -x "$servers/node_modules/.bin/conformance" ]; then
  mkdir -p "$servers"
  PATH="$servers/node/bin:$PATH" npm install --prefix "$servers" --no-audit --no-fund \
    @modelcontextprotocol/server-filesystem@2026.8.31 \
    @modelcontextprotocol/server-memory@2026.8.31 \
    @modelcontextprotocol/conformance@0.2.0-alpha.12
fi
[ -x "$servers/git/bin/pip" ] || python3 -m venv "$servers/git"
# GitPython 3.3 refuses a Git older than 2.52, which is newer than Debian's.
"$servers/git/bin/pip" install -q mcp-server-git==2026.10.19 gitpython==3.2.1
export SAGAFLOW_TEST_SERVERS="$servers"
