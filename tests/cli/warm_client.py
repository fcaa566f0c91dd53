"""Hands its words, streams, folder and variables to `warm.py`, and exits as that command does.

It imports only what is built in, so that it starts at once.
"""

import _socket
import marshal
import posix
import sys

if __name__ == "__main__":
    warm = _socket.socket(_socket.AF_UNIX)
    warm.connect(sys.argv[1])
    descriptors = b"".join(each.to_bytes(4, sys.byteorder) for each in (0, 1, 2, posix.open(".", posix.O_RDONLY)))
    warm.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    warm.sendall(marshal.dumps((sys.argv[2:], posix.environ)))
    if (code := int(warm.recv(16))) < 0:
        posix.kill(posix.getpid(), -code)
    sys.exit(code)
