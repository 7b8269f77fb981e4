from base64 import b64encode

from driftway.extras.encryption import Encryption

OLD_KEY, NEW_KEY = (b64encode(bytes([n]) * 32).decode() for n in (1, 2))
OLD, NEW, BOTH = Encryption([OLD_KEY]), Encryption([NEW_KEY]), Encryption([NEW_KEY, OLD_KEY])
SECRET = "hunter2-swordfish"
