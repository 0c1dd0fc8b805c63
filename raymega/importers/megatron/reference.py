"""The table of flags in docs/migrating.md. `python -m raymega.importers.megatron.reference` prints it."""

from raymega.importers.megatron import flags


def reference() -> str:
    lacking: dict[str, list[str]] = {}
    for name, (_, what) in flags.UNSUPPORTED.items():
        lacking.setdefault(what, []).append(name)
    mapped = [
        (name, f"`{flag.key}`" + ("" if flag.default is None else f" (if absent, {flag.default})"))
        for name, flag in flags.DIRECT.items()
    ]
    mapped += [(name, f"`{key}: {str(value).lower()}`") for name, (key, value) in flags.SWITCHES.items()]
    mapped += [*flags.COMBINED.items(), *((old, f"As `{new}`") for old, new in flags.RENAMED.items())]
    idle = [(" ".join(f"--{name}" for name in names.split()), why) for why, names in flags.NOT_NEEDED.items()]
    return "\n".join(
        [
            _table("Flag", "Becomes", mapped),
            _table("Unsupported", "raymega lacks", [(" ".join(names), what) for what, names in lacking.items()]),
            _table("Not needed", "Because", idle),
        ]
    )


def _table(left: str, right: str, rows: list[tuple[str, str]]) -> str:
    lines = [f"| {', '.join(f'`{name}`' for name in names.split())} | {text} |\n" for names, text in rows]
    return f"| {left} | {right} |\n|---|---|\n{''.join(lines)}"


if __name__ == "__main__":
    print(reference(), end="")
