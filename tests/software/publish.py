"""Makes small packages and images from this machine's own programs, so that no test needs a public registry.

publish.py wheel FOLDER NAME VERSION          for a package index; its module and its command print the version
publish.py conda FOLDER NAME VERSION [PROGRAM]   for a channel; without a program, one that prints the version
publish.py image FOLDER MARK PROGRAM...       an OCI layout, whose /etc/mark has MARK
"""

import bz2
import gzip
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path


def tar(files):
    """A value is a file's bytes, or the target of a link."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, contents in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if isinstance(contents, str):
                entry.type, entry.linkname, contents = tarfile.SYMTYPE, contents, b""
            entry.size = len(contents)
            archive.addfile(entry, io.BytesIO(contents))
    return packed.getvalue()


def wheel(folder, name, version):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = '{version}'\ndef main():\n    print('{name}', VERSION)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        f"{info}/RECORD": "",
    }
    (folder / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / name / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)


def conda(folder, name, version, program=None):
    placeholder = "/opt/built-here"
    script = f'#!/bin/sh\necho "$(cat {placeholder}/share/{name}) $GREETING"\n'
    files = {
        f"bin/{name}": Path(shutil.which(program)).read_bytes() if program else script.encode(),
        f"share/{name}": f"{name} {version}".encode(),
        f"etc/conda/activate.d/{name}.sh": b"export GREETING=activated\n",
    }
    paths = {path: {"_path": path, "path_type": "hardlink", "size_in_bytes": len(files[path])} for path in files}
    if not program:
        paths[f"bin/{name}"].update(prefix_placeholder=placeholder, file_mode="text")
    index = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    files["info/index.json"] = json.dumps({**index, "noarch": "generic"}).encode()
    files["info/paths.json"] = json.dumps({"paths_version": 1, "paths": list(paths.values())}).encode()
    package, file_name = bz2.compress(tar(files), 1), f"{name}-{version}-0.tar.bz2"
    (folder / "noarch").mkdir(parents=True, exist_ok=True)
    (folder / "noarch" / file_name).write_bytes(package)
    listing = folder / "noarch/repodata.json"
    listed = json.loads(listing.read_text())["packages"] if listing.exists() else {}
    hashes = {"sha256": hashlib.sha256(package).hexdigest(), "md5": hashlib.md5(package).hexdigest()}
    listed[file_name] = {**index, **hashes, "size": len(package)}
    listing.write_text(json.dumps({"info": {"subdir": "noarch"}, "packages": listed}))


def image(folder, mark, *programs):
    def blob(kind, contents):
        digest = hashlib.sha256(contents).hexdigest()
        (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        (folder / "blobs/sha256" / digest).write_bytes(contents)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(contents)}

    base = {"bin": "usr/bin", "etc/deleted": b"", "etc/passwd": b"root:x:0:0::/root:/bin/sh\n"}
    for program in programs:
        path = shutil.which(program)
        libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", path], text=True))
        base.update({library[1:]: Path(library).read_bytes() for library in libraries})
        base[f"usr/bin/{program}"] = Path(path).read_bytes()
    layers = [tar(base), tar({"etc/.wh.deleted": b"", "etc/mark": f"{mark}\n".encode()})]
    settings = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[subprocess.check_output(["arch"], text=True).strip()],
        "os": "linux",
        "config": {"Env": ["PATH=/usr/bin", "FLAVOUR=own"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(it).hexdigest()}" for it in layers]},
    }
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", json.dumps(settings).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer, 1, mtime=0)) for layer in layers],
    }
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", json.dumps(manifest).encode())]}
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')


if __name__ == "__main__":
    {"wheel": wheel, "conda": conda, "image": image}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
