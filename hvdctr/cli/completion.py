"""The names that the shell's Tab key offers."""


def images(incomplete: str) -> list[str]:
    from hvdctr.images import recipe, store

    names = {*recipe.bundled(), *(record.name for record in store.records())}
    return sorted(name for name in names if name.startswith(incomplete))


def jobs(incomplete: str) -> list[str]:
    from hvdctr.jobs import records

    return [record.name for record in records.load_all() if record.name.startswith(incomplete)]
