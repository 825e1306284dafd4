"""The settings for exporting to wandb and Prometheus. Each is off unless it is asked for."""

from dataclasses import dataclass

from ntp.config.rules import checked, require


@dataclass
class WandbConfig:
    project: str | None = None

    def validate(self) -> None:
        if (name := self.project) is not None:
            valid = 0 < len(name) <= 128 and name.isprintable() and set(name).isdisjoint("/\\#?%:")
            require(valid, "wandb.project", name, r"1 to 128 characters, none of them / \ # ? % :")


@dataclass
class PrometheusConfig:
    port: int | None = checked(None, lambda port: 0 <= port < 65536, "from 0 to 65535")
    host: str = "127.0.0.1"

    def validate(self) -> None:
        valid = self.host != "" and self.host.isprintable()
        require(valid, "prometheus.host", repr(self.host), "an address, such as 0.0.0.0")
