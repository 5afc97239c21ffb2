"""A virtual machine with a PCI device that has a GPU's ids and nothing behind them."""

import socket
import struct
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

_REPLY, _CONFIG_WRITE, _CONFIG_READ, _UNANSWERED = 1, 2, 3, (0, 6)
_COMMAND_REGISTER = 4


def _play_card(link: socket.socket, vendor: int, device: int) -> None:
    """The far end of QEMU's x-pci-proxy-dev."""
    config = bytearray(4096)
    struct.pack_into("<HH4xI", config, 0, vendor, device, 0x030000A1)  # a VGA controller
    with suppress(OSError):
        while header := link.recv(16, socket.MSG_WAITALL):
            command, size = struct.unpack("<i4xQ", header)
            body, answer = link.recv(size, socket.MSG_WAITALL) if size else b"", 0
            if command in (_CONFIG_WRITE, _CONFIG_READ):
                address, value, length = struct.unpack_from("<IIi", body)
                if command == _CONFIG_WRITE and address == _COMMAND_REGISTER:
                    config[address : address + length] = value.to_bytes(4, "little")[:length]
                answer = int.from_bytes(config[address : address + length], "little")
            if command not in _UNANSWERED:
                link.sendall(struct.pack("<i4xQQ", _REPLY, 8, answer))


def boot(disk: Path, kernel: Path, initrd: Path, pci_id: str, console: Path, seconds: int) -> str:
    """Runs until the guest powers off, through any reboots, and gives what its console showed."""
    ours, theirs = socket.socketpair()
    threading.Thread(
        target=_play_card, args=(ours, *(int(part, 16) for part in pci_id.split(":"))), daemon=True
    ).start()
    argv = [
        *("qemu-system-x86_64", "-accel", "tcg", "-m", "2G", "-nic", "none", "-display", "none", "-vga", "none"),
        *("-object", "memory-backend-memfd,id=m,size=2G,share=on", "-numa", "node,memdev=m"),
        *("-device", f"x-pci-proxy-dev,id=gpu0,fd={theirs.fileno()}"),
        *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe", "-serial", f"file:{console}"),
        *("-kernel", kernel, "-initrd", initrd, "-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off"),
    ]
    with ours, theirs:
        subprocess.run(argv, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, timeout=seconds, check=True)
    return console.read_text(errors="replace")
