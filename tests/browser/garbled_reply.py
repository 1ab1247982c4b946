"""In a worker that imports this, the payments' gateway moves the money and garbles its first reply, past retrying."""

from project.payments import gateway

real_send = gateway.send


def send(*arguments, **key):
    try:
        return real_send(*arguments, **key)
    except TimeoutError:
        raise ValueError("The gateway's reply was garbled.") from None


gateway.send = send
