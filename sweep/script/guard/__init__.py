"""Keep a trial from changing the user's files, or anything on another machine.

This guards against accidents, and is no sandbox. `launch.py` starts the script under the best that
the kernel offers, and `install.py` adds in each of its Pythons what the kernel cannot do.

- `redirect`: overlayfs sends every write of every program to the scratch folder.
- `deny`: patches redirect Python's writes, and Landlock denies all others.
- `none`: the same patches, and other programs are not started.

What runs in the script's process imports only the standard library.
"""
