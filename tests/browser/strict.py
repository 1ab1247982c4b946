"""The strictest content security policy under which a page can load its own files."""

POLICY = "default-src 'self'; base-uri 'none'; form-action 'self'"


def middleware(get_response):
    def with_policy(request):
        response = get_response(request)
        response["Content-Security-Policy"] = POLICY
        return response

    return with_policy
