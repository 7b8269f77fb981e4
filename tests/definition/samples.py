"""Source text for the small projects that these tests load."""


def workflow(body, before="", bases="Workflow"):
    lines = "\n".join(f"        {line}" for line in body.splitlines())
    return f"{before}\nclass W({bases}):\n    async def handle(self):\n{lines}\n"
