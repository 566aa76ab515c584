version: 1
description: Debian's base system alone
bootstrap: bookworm
