#!/bin/sh -p
# DOCKER. A starter runs nine docker commands for a job. Seven need nothing of us, and are spared a start of Python.
# -p, because it runs some with two different uids, of which a shell would otherwise drop one.

site_docker=
{ read -r site_docker <@SITE_DOCKER@; } 2>/dev/null
case $site_docker:$1 in
/*:images | /*:tag | /*:rm) exec "$site_docker" "$@" ;;
/*:inspect)
    case $3 in *DockerError*) ;; *) exec "$site_docker" "$@" ;; esac
    if state=$("$site_docker" "$@" 2>&1); then
        case $state in *'DockerError=""'*) printf '%s\n' "$state" && exit ;; esac
    fi
    ;;
esac
exec @LIBEXEC@/docker-python "$@"
