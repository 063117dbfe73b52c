"""Builds a project whose only file is the script `tool`."""

import zipfile


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    name = "own-1.0-py3-none-any.whl"
    with zipfile.ZipFile(f"{wheel_directory}/{name}", "w") as wheel:
        script = zipfile.ZipInfo("own-1.0.data/scripts/tool")
        script.external_attr = 0o100755 << 16
        with open("tool") as file:
            wheel.writestr(script, file.read())
        wheel.writestr("own-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: own\nVersion: 1.0\n")
        wheel.writestr("own-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("own-1.0.dist-info/RECORD", "")
    return name
