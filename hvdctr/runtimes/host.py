"""No container: a worker is an sshd and an agent on the host itself, in the environment that the user has active."""

from hvdctr.runtimes.none import InPlace


class OnHost(InPlace):
    takes_environment = True
