"""The names that the shell's Tab key offers."""


def images(incomplete: str) -> list[str]:
    from hvdctr.images.resolve import known_names

    return [name for name in known_names() if name.startswith(incomplete)]


def jobs(incomplete: str) -> list[str]:
    from hvdctr.jobs import records

    return [record.name for record in records.load_all() if record.name.startswith(incomplete)]


def running(incomplete: str) -> list[str]:
    """Also the jobs that were given no name."""
    from hvdctr.launch.inside.running import load_all

    return sorted({*jobs(incomplete), *(each.name for each in load_all() if each.name.startswith(incomplete))})


def clusters(incomplete: str) -> list[str]:
    from hvdctr.settings.clusters import known

    return [name for name in known() if name.startswith(incomplete)]
