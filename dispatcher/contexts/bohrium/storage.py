"""Uploading a job's archive to the storage of the access-key API."""

from __future__ import annotations

import base64
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dispatcher.contexts.bohrium import hiding, wire
from dispatcher.contexts.bohrium.api import KeyApi
from dispatcher.contexts.transfer import Meter
from dispatcher.errors import RemoteError, TryLaterError

STORE_PART = 50 << 20


@dataclass(repr=False)
class Reservation:
    """A job id that has not started, and the right to upload its input."""

    job_id: str
    group: int | None
    key: str
    host: str
    token: str
    upload_id: str = ""
    parts: list[str] = field(default_factory=list)
    started_over: bool = False

    @classmethod
    def make(cls, api: KeyApi, project: int, name: str, group: int | None, file_name: str) -> Reservation:
        body = {"projectId": project, "name": name, "bohrGroupId": group or 0}
        with wire.needed(f"cannot get a storage token and a job id in project {project}"):
            data = wire.insist(lambda: api.call("POST", f"{api.jobs_route}/create", body=body))
        job_id, path, token = (str(wire.field(data, key, "job/create")) for key in ("jobId", "storePath", "token"))
        host = data.get("storeHost") or os.environ.get("TIEFBLUE_BASE_URL") or "https://tiefblue.dp.tech"
        key = f"{path.rstrip('/')}/{file_name}"
        return cls(job_id, data.get("jobGroupId") or None, key, host.rstrip("/"), hiding.hide(token))

    def upload(self, link: wire.Wire, archive: Path, meter: Meter) -> None:
        """Called again after a fault, it goes on from the last whole part."""
        with archive.open("rb") as file:
            if archive.stat().st_size <= STORE_PART:
                self._post(link, "binary", {"path": self.key, "option": {}}, data=file.read())
                return
            if not self.upload_id:
                data = self._post(link, "multipart/init", json={"path": self.key, "option": {}})
                self.upload_id = wire.field(data, "initialKey", "multipart/init")
            file.seek(len(self.parts) * STORE_PART)
            while part := file.read(STORE_PART):
                meter.add(0)
                where = {"initialKey": self.upload_id, "number": len(self.parts) + 1, "objectKey": self.key}
                data = self._post(link, "multipart/upload", {**where, "partSize": len(part)}, data=part)
                self.parts.append(wire.field(data, "partString", "multipart/upload"))
        self._complete(link)

    def _complete(self, link: wire.Wire) -> None:
        body = {"path": self.key, "initialKey": self.upload_id, "partString": self.parts}
        try:
            self._post(link, "multipart/complete", json=body)
        except (TryLaterError, wire.UnauthorisedError):
            raise
        except RemoteError as error:
            if self.started_over:
                raise
            # An earlier request may have ended the upload and lost its reply, and nothing says whether it did.
            self.upload_id, self.parts, self.started_over = "", [], True
            raise TryLaterError(str(error)) from None

    def _post(self, link: wire.Wire, route: str, parameters: object = None, **more: Any) -> Any:
        url, headers = f"{self.host}/api/upload/{route}", {"Authorization": f"Bearer {self.token}"}
        if parameters:
            headers["X-Storage-Param"] = base64.b64encode(json.dumps(parameters).encode()).decode()
        with wire.needed(f"cannot upload {self.key}"):
            return wire.insist(lambda: link.call("POST", url, bare=True, headers=headers, **more))
