from django.core.mail import EmailMessage
from django.core.mail.backends import console


class EmailBackend(console.EmailBackend):
    """Prints each mail on one line. Django's own takes a dozen for each, which would bury the demo's logins."""

    def write_message(self, message: EmailMessage) -> None:
        text = "".join(filter(str.isprintable, " ".join(message.body.split())))
        self.stream.write(f"Mail to {', '.join(message.recipients())}: {text}\n")
