from sagaflow_mcp.cli import main

main()
