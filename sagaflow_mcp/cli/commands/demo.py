import typer

from sagaflow_mcp.cli.common import fail
lazy from sagaflow_mcp.demo import story


def register(app: typer.Typer) -> None:
    @app.command()
    def demo() -> None:
        """Watch a retry, a saga, a crash and an approval at a refund desk, in a temporary folder."""
        if not story.run():
            fail("The desk's books are not as they should be: see the lines marked WRONG.")
